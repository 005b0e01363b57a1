"""One loader for each kind of TEACHER."""
