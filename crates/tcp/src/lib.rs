//! TCP translation between a guest's segments and a host socket.
