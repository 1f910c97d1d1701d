"""Job files, their steps on one machine or many, and folders that are ready to publish."""
