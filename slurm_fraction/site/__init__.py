"""What an admin runs to set a site up and to check it. Each folder imports only the folders below it."""
