"""The client's insides. Programs use the names that `kvferry` and its other modules export."""
