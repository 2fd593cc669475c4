collect_ignore = ["slow"]  # minutes each; name the folder to run them
