"""Cloud platforms: their endpoints and credentials, on the shared codecs."""
