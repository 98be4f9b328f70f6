//! Prints an error whose causes may include a failed gRPC call.

/// An error and its causes on one line. Of a gRPC status, only the message is printed.
pub fn chain(error: &(dyn std::error::Error + 'static)) -> String {
    forkyard_model::error_chain_with(error, |cause| match cause.downcast_ref::<tonic::Status>() {
        Some(status) => status.message().to_owned(),
        None => cause.to_string(),
    })
}
