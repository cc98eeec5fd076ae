"""Values shared by every layer: attachments, messages, journal entries, policies and errors."""
