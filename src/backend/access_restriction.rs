//! Applies CUDA's access restrictions to the other backends. Shared machines rely on
//! `CUDA_VISIBLE_DEVICES` and on a card's compute mode, and Vulkan and DX12 ignore both.

use super::factory::DeviceHandle;
use super::kind::BackendKind;
use super::nvml::{NvidiaCard, list_nvidia_cards};
use super::pci::PciBus;

const VISIBILITY_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

/// Returns why `device` must not be used, if it is a restricted NVIDIA card.
pub fn find_access_restriction(device: &DeviceHandle) -> Option<String> {
    if matches!(device.kind, BackendKind::Cuda | BackendKind::Cpu) || device.is_software {
        return None;
    }
    // Only CUDA can interpret the variable, since it numbers the cards in its own order.
    let visible_buses = std::env::var_os(VISIBILITY_VARIABLE).map(|_| {
        let visible = BackendKind::Cuda.enumerate_devices().unwrap_or_default();
        Vec::from_iter(visible.iter().filter_map(|device| device.bus))
    });
    find_restriction_among(device, &list_nvidia_cards(), visible_buses.as_deref())
}

fn find_restriction_among(
    device: &DeviceHandle,
    cards: &[NvidiaCard],
    visible_buses: Option<&[PciBus]>,
) -> Option<String> {
    // If either has no bus, the device may be any card of its name.
    let matching = Vec::from_iter(cards.iter().filter(|card| match device.bus.zip(card.bus) {
        Some((device_bus, card_bus)) => device_bus == card_bus,
        None => card.name == device.name,
    }));
    let mut possible_buses = Vec::from_iter(matching.iter().map(|card| card.bus.or(device.bus)));
    // NVML is missing on some SoCs and in some containers.
    if cards.is_empty() && device.name.starts_with("NVIDIA") {
        possible_buses.push(device.bus);
    }
    let is_hidden = |bus: &Option<PciBus>| {
        visible_buses
            .is_some_and(|visible| bus.map_or(visible.is_empty(), |bus| !visible.contains(&bus)))
    };
    if possible_buses.iter().any(is_hidden) {
        return Some(format!(
            "{VISIBILITY_VARIABLE} is set, and CUDA does not list this card"
        ));
    }
    let is_reserved = matching.iter().any(|card| card.is_reserved);
    is_reserved.then(|| "its compute mode excludes this process; see `nvidia-smi`".into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::pci::encode_pci_bus;

    /// Creates a card whose memory query failed, as it does in MIG mode.
    fn create_card(bus: Option<PciBus>, is_reserved: bool) -> NvidiaCard {
        NvidiaCard {
            name: "NVIDIA T4".into(),
            bus,
            memory: None,
            is_reserved,
            processes: Vec::new(),
        }
    }

    fn is_restricted(
        bus: Option<PciBus>,
        cards: &[NvidiaCard],
        visible: Option<&[PciBus]>,
    ) -> bool {
        let mut adapter = BackendKind::Cpu.enumerate_devices().unwrap().remove(0);
        adapter.name = "NVIDIA T4".into();
        adapter.bus = bus;
        find_restriction_among(&adapter, cards, visible).is_some()
    }

    #[test]
    fn only_hidden_and_reserved_cards_are_restricted() {
        // One bus number in four domains, of which the last has another vendor's card.
        let [first, second, reserved, foreign] =
            [1, 2, 3, 4].map(|domain| encode_pci_bus(domain, 0));
        let cards = [first, second, reserved].map(|bus| create_card(Some(bus), bus == reserved));
        assert!(!is_restricted(Some(first), &cards, None));
        assert!(!is_restricted(Some(first), &cards, Some(&[first])));
        assert!(is_restricted(Some(second), &cards, Some(&[first])));
        assert!(is_restricted(None, &cards, Some(&[first, reserved])));
        assert!(is_restricted(Some(reserved), &cards, None));
        assert!(!is_restricted(Some(foreign), &cards, Some(&[])));
    }

    #[test]
    fn hidden_card_is_restricted_without_nvml_or_its_pci_query() {
        for cards in [&[][..], &[create_card(None, false)]] {
            assert!(is_restricted(Some(1), cards, Some(&[2])));
            assert!(is_restricted(None, cards, Some(&[])));
            assert!(!is_restricted(Some(1), cards, Some(&[1])));
            assert!(!is_restricted(Some(1), cards, None));
        }
    }
}
