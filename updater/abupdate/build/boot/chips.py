"""The chips that the overlays i2c-rtc and i2c-sensor offer, by Raspberry Pi's names for them."""

from dataclasses import dataclass, field

RISING, FALLING, HIGH, LOW = 1, 2, 4, 8  # when a chip interrupts


@dataclass(frozen=True)
class Chip:
    compatible: str
    address: int
    interrupt: int = 0  # for one whose driver needs a GPIO for that
    properties: str = ""
    parameters: dict[str, str] = field(default_factory=dict)  # each with what it sets


def _family(maker: str, address: int, names: str, **parameters: str) -> dict[str, Chip]:
    return {name: Chip(f"{maker},{name}", address, parameters=parameters) for name in names.split()}


CLOCKS = {
    **_family("abracon", 0x69, "abx80x"),
    **_family("dallas", 0x68, "ds1307 ds1339 ds1340"),
    **_family("maxim", 0x68, "ds3231"),
    **_family("microchip", 0x6F, "mcp7940x mcp7941x"),
    **_family("microcrystal", 0x69, "rv1805"),
    **_family("microcrystal", 0x52, "rv3028"),
    **_family("microcrystal", 0x51, "rv3032"),
    **_family("microcrystal", 0x32, "rv8803"),
    **_family("nxp", 0x51, "pcf2127 pcf2129 pcf85063 pcf85063a pcf85363 pcf8563"),
    **_family("nxp", 0x53, "pcf2131"),
    **_family("nxp", 0x68, "pcf8523"),
    **_family("sii", 0x30, "s35390a"),
    **_family("st", 0x68, "m41t62 m41t80"),
    **_family("ti", 0x68, "bq32000"),
    **_family("whwave", 0x32, "sd3078"),
}
# For every clock. A driver passes over those that are not for its chip.
CLOCK_PARAMETERS = {
    "wakeup-source": ("wakeup-source?",),
    "quartz-load-femtofarads": ("quartz-load-femtofarads:0",),
    "trickle-resistor-ohms": ("trickle-resistor-ohms:0", "abracon,tc-resistor:0"),
    "trickle-diode-type": ("abracon,tc-diode",),
    "trickle-diode-disable": ("trickle-diode-disable?",),
    "trickle-voltage-mv": ("trickle-voltage-millivolt:0",),
    "backup-switchover-mode": ("unread,backup-switchover-mode:0",),
}

_SHUNT = {"shunt_resistor": "shunt-resistor:0"}
SENSORS = {
    **_family("adi", 0x20, "ad7992 ad7993 ad7994 ad7997 ad7998"),
    **_family("adi", 0x28, "ad7991 ad7995"),
    **_family("adi", 0x29, "ad7999"),
    **_family("adi", 0x48, "adt7410"),
    **_family("adi", 0x1D, "adxl355"),
    **_family("ams", 0x5B, "ccs811"),
    **_family("amstaos", 0x29, "tsl4531"),
    **_family("aosong", 0x38, "aht10 aht20"),
    **_family("bosch", 0x76, "bme280 bme680 bmp280 bmp380"),
    **_family("bosch", 0x77, "bmp085 bmp180"),
    **_family("bosch", 0x29, "bno055"),
    **_family("dallas", 0x48, "ds1621"),
    **_family("maxim", 0x36, "max17040"),
    **_family("maxim", 0x18, "mcp980x"),
    **_family("meas", 0x40, "htu21"),
    **_family("meas", 0x76, "ms5637 ms5803 ms5805 ms5837"),
    **_family("national", 0x4F, "lm75", lm75addr="reg:0"),
    **_family("rohm", 0x23, "bh1750"),
    **_family("sensirion", 0x58, "sgp30"),
    **_family("sensirion", 0x44, "sht3x sht4x"),
    **_family("sensirion", 0x70, "shtc3"),
    **_family("sensirion", 0x69, "sps30"),
    **_family("sensirion", 0x4A, "sts3x"),
    **_family("silabs", 0x40, "si7020"),
    **_family("ti", 0x48, "ads7828 ads7830", label="label"),
    **_family("ti", 0x40, "ina219 ina220 ina226 ina230 ina231", **_SHUNT),
    **_family("ti", 0x40, "ina260"),
    **_family("ti", 0x48, "tmp102 tmp117"),
    **_family("vishay", 0x10, "veml3235 veml6040 veml6075 veml7700"),
    **_family("vishay", 0x38, "veml6070"),
    **{
        name: Chip(
            f"ti,{name}",
            0x40,
            properties="shunt-resistor = <1000>; ti,shunt-gain = <1>;",
            parameters={**_SHUNT, "gain": "ti,shunt-gain:0"},
        )
        for name in ("ina237", "ina238")
    },
    "adxl345": Chip("adi,adxl345", 0x53, HIGH),
    "as73211": Chip("ams,as73211", 0x74, RISING),
    "as7331": Chip("ams,as7331", 0x74, RISING),
    "bmp58x": Chip("bosch,bmp580", 0x46),
    "hdc100x": Chip("ti,hdc1000", 0x40),
    "hdc3020": Chip("ti,hdc3020", 0x44, RISING),
    "hts221": Chip("st,hts221", 0x5F, RISING),
    "jc42": Chip("jedec,jc-42.4-temp", 0x18, parameters={"no_timeout": "smbus-timeout-disable?"}),
    "max30102": Chip("maxim,max30102", 0x57, FALLING),
    "mpu6050": Chip("invensense,mpu6050", 0x68, FALLING),
    "mpu9250": Chip("invensense,mpu9250", 0x68, FALLING),
    "ms8607": Chip("meas,ms8607-temppressure", 0x76),
    "scd4x": Chip("sensirion,scd40", 0x62),
    "sht85": Chip("sensirion,sht3x", 0x44),  # an SHT35 on pins
    "tcs3472": Chip("amstaos,tcs3472", 0x29, RISING),
    "veml6030": Chip("vishay,veml6030", 0x48, LOW),
    "veml6035": Chip("vishay,veml6035", 0x29, LOW),
}
