"""Other kinds of attention and layer, chosen by `EncoderConfig`."""
