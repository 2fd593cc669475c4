"""The series classifier."""
