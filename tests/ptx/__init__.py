"""The shipped PTX, translated to C++ and run on real threads under ThreadSanitizer."""
