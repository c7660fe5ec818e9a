"""S3: credentials, listing, transfer and archives."""
