"""The several nearest centers of each row, and nearest rows of each center."""
