#!/usr/bin/env python
from sotto_site.cli import main

if __name__ == "__main__":
    main()
