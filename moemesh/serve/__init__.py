"""The servers. service.py is the one request path; http/ and rpc/ translate their protocols onto it."""
