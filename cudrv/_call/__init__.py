"""One piece of work on the device: where its arrays go (`placement`), and making it (`execute`) or recording it."""
