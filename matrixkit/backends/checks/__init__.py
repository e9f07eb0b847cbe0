"""What back ends use to answer `matrixkit doctor`. Nothing here changes a machine."""
