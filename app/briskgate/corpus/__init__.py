"""Users' files of chats and text, for the commands that measure and train."""
