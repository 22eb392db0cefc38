"""Campaign delivery. A placement without campaigns never enters this package."""
