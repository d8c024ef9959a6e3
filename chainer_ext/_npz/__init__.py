"""The npz codec: reads and writes the files, checked, straight from and into arrays."""
