"""Other kinds of attention and layer, behind `EncoderConfig`. `settings.py` lists them."""
