site_name: foveate
site_description: A durable agent runtime for images, documents, audio and video.
# The directory is ignored by git, like the other build outputs.
site_dir: dist/site
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

# With --strict, each of these warnings fails the build.
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            extensions: [docs/api/griffe_exports.py]
            filters: public
            heading_level: 1
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Overview: index.md
  - Building agents:
      - agents.md
      - events.md
      - conversations.md
      - files.md
      - File formats:
          - formats/images-audio-video.md
          - formats/pdf.md
          - formats/word-and-slides.md
          - formats/spreadsheets.md
          - formats/text-and-containers.md
      - large-files.md
      - media.md
      - urls.md
      - providers.md
      - platforms.md
      - incremental.md
      - mcp.md
      - computer-use.md
      - server-tools.md
      - hooks.md
      - guardrails.md
  - Operations:
      - durability.md
      - batches.md
      - deployment.md
      - storage.md
      - isolation.md
      - fleet.md
      - observing.md
      - performance.md
  - Interfaces:
      - prepare.md
      - mcp-server.md
      - cli.md
      - viewer.md
      - http.md
      - chat.md
      - a2a.md
  - Recipes:
      - recipes/browser-agent.md
      - recipes/invoices.md
      - recipes/chat-backend.md
      - recipes/contract-review.md
      - recipes/ledger.md
      - recipes/voice-notes.md
      - recipes/s3.md
      - recipes/resize-hook.md
      - recipes/erasure.md
      - recipes/moving-over.md
  - API reference:
      - foveate: api/foveate.md
      - foveate.llm: api/llm.md
      - foveate.testing: api/testing.md
      - foveate.serve: api/serve.md
      - foveate.serve.viewer: api/viewer.md
      - foveate.temporal: api/temporal.md
  - architecture.md
