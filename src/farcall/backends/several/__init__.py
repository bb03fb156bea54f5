"""A list of back ends that acts as one. It is built only on what every adapter offers."""
