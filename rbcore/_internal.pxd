# The door for compiled code: inline C, so nothing is imported when it runs.
from rbcore._primitives.kernels cimport lowest_bit, mix, random_below
