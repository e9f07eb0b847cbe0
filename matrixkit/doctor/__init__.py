"""`matrixkit doctor`: whether cells could run on a machine."""
