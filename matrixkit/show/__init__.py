"""`matrixkit show`: a cell as a command to paste into a shell."""
