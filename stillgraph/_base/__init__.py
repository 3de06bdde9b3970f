"""What all other folders share: errors, lines of source, the manifest and the tables of targets."""
