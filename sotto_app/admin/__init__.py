"""The admin's pages. Importing a module registers its pages."""
