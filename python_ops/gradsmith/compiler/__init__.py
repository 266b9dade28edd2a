"""The compiler behind `gradsmith.kernel`. docs/compiler.md describes its stages."""
