conductivity 0.8
