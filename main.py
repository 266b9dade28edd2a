"""Fits a curve with a small Keras model made of Gradsmith's ops, and plots the result.

Once Gradsmith is installed, `python -m curvefit` does the same from any folder.
"""

if __name__ == "__main__":
    try:
        from curvefit.__main__ import main

        main()
    except ModuleNotFoundError as error:
        raise SystemExit(
            f'{error.name} is missing. In Gradsmith\'s folder, run: pip install ".[examples]"'
        ) from None
