"""One reader per dataset format. Each yields unvalidated rows, which `handwriting.datasets.loading` checks."""
