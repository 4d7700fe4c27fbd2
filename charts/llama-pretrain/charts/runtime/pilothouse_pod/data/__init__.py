"""The user's data: finding and reading the files, tokenising text and packing conversations."""
