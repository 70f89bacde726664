"""HTTP, over libcurl."""
