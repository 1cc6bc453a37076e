"""What keeps the programs and files of earlier releases working."""
