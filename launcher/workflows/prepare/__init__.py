"""What comes before any machine: the project, its checks, previews, the catalog and secrets."""
