"""What a chat is made of, for the server and for the commands that read data files."""
