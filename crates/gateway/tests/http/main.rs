//! The gateway's HTTP surface, against fakes of control and of workers on loopback.

mod api;
mod fake_control;
mod fake_worker;
mod proxy;
mod refusals;
mod region;
mod starts;
