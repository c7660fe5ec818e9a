"""s3://: Amazon S3, and every store that speaks its API."""
