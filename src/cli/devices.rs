//! `charrnn devices`

use charrnn::DeviceInfo;

use super::options::CommonArguments;
use super::terminal::{Stdout, format_bytes};

fn print_device(device: &DeviceInfo, stdout: &mut Stdout) -> std::io::Result<()> {
    let mut heading = format!("{} {}: {}", device.backend, device.index, device.name);
    if device.software {
        heading += ", a software driver that auto never selects";
    }
    stdout.write_wrapped(heading)?;
    stdout.write_wrapped(format!(
        "  {} free of {} ({})",
        format_bytes(device.free_bytes as usize),
        format_bytes(device.total_bytes as usize),
        device.free_source
    ))?;
    for process in &device.holders {
        stdout.write_wrapped(format!("  used by {process}"))?;
    }
    if let Some(problem) = &device.problem {
        stdout.write_wrapped(format!("  unusable: {problem}"))?;
    }
    if let Some(explanation) = &device.last_chosen {
        stdout.write_wrapped(format!("  auto last selected it for {explanation}"))?;
    }
    Ok(())
}

pub fn run(common: &CommonArguments) -> anyhow::Result<()> {
    let devices = charrnn::devices(&common.to_device_options())?;
    let mut stdout = Stdout::new();
    if common.json {
        stdout.write_json(&devices.found)?;
    } else {
        for device in &devices.found {
            print_device(device, &mut stdout)?;
        }
    }
    for (kind, reason) in &devices.unavailable {
        let line = format!("{kind}: unavailable: {reason}");
        if common.json {
            common.print_notice(line);
        } else {
            stdout.write_wrapped(line)?;
        }
    }
    Ok(stdout.flush()?)
}
