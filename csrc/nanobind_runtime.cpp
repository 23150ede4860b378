// nanobind ships its runtime as source, which setuptools wants named from inside the project.
#include <nb_combined.cpp>
