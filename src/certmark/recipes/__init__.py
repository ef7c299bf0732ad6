"""The two papers' tables and figures, each as a declaration of jobs and of claims to judge."""
