#![allow(unsafe_code)]

pub mod namespace;
pub mod tap;
pub mod guest;
