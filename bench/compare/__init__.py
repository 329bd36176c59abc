"""stagecompare: runs stagebench on several targets in turn, and compares them with the first."""
