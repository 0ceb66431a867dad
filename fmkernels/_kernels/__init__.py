"""A folder for each kernel: its declaration, its plain torch reference and its launchers."""
