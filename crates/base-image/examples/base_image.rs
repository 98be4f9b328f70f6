//! Builds the `base` image, or finds it in the cache, with the given program as its `/init`.
//!
//! `cargo run -p forkyard-base-image --example base_image -- PROGRAM`

fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let init = std::fs::read(std::env::args_os().nth(1).ok_or("usage: base_image PROGRAM")?)?;
    let settings = forkyard_base_image::Settings::default().checked()?;
    println!(
        "{:#?}",
        forkyard_base_image::base_image(&forkyard_base_image::default_cache(), &settings, &init)?
    );
    Ok(())
}
