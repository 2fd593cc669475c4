"""Answers as files, as the bodies of replies, and as data frames."""
