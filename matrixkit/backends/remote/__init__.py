"""What back ends share for another machine: its sandboxes, shells and Hub cache."""
