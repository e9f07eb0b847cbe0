"""From config and source to the selected cells. No daemon, network or clock."""
