"""Which GPIOs of the 40-pin header each bus can have."""

INPUT, OUTPUT, ALT0, ALT3, ALT4, ALT5 = 0, 1, 4, 7, 3, 2  # as brcm,function numbers them
I2C_PINS = (2, 3)

# For each bus, its function, its data and clock pins, and its chip selects.
SPI = {
    0: (ALT0, (9, 10, 11), (8, 7)),
    1: (ALT4, (19, 20, 21), (18, 17, 16)),
    3: (ALT3, (1, 2, 3), (0, 24)),
    4: (ALT3, (5, 6, 7), (4, 25)),
    5: (ALT3, (13, 14, 15), (12, 26)),
    6: (ALT3, (19, 20, 21), (18, 27)),
}
# For each bus, the pins that can be its SDA, the default first. SCL is the next pin.
PI4_I2C = {3: (4, 2), 4: (8, 6), 5: (12, 10), 6: (22, 0)}
PI5_I2C = {0: (0, 8), 1: (2, 10), 2: (4, 12), 3: (6, 14, 22)}
# For each UART, its TX. RX, CTS and RTS are the next pins.
PI4_UARTS = {2: 0, 3: 4, 4: 8, 5: 12}
