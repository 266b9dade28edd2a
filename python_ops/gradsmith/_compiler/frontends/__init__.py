"""What users write, turned into one of the compiler's two forms: a graph, or loops."""
