"""One number for each input token: what it contributes to a flow."""
