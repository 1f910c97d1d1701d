"""The users' texts and chats, from their files to the tokens that are run and scored."""
