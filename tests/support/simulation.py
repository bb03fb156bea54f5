"""A real EnergyPlus simulation. This module does not import farcall, so that tests can choose the order."""

import tempfile

from pyenergyplus.api import EnergyPlusAPI

from .processes import ROOT

MODEL = str(ROOT / "examples" / "one-zone.idf")
VARIABLE = ("Zone Mean Air Temperature", "Z")


class Simulation:
    def __init__(self, api=None):
        self.api = api or EnergyPlusAPI()
        self.state = self.api.state_manager.new_state()
        self.set_up()

    def set_up(self):
        self.temperatures = []
        self.api.runtime.set_console_output_status(self.state, False)
        self.api.exchange.request_variable(self.state, *VARIABLE)
        self.api.runtime.callback_end_zone_timestep_after_zone_reporting(state=self.state, f=self.record)

    def record(self, state):
        exchange = self.api.exchange
        if exchange.api_data_fully_ready(state) and not exchange.warmup_flag(state):
            self.temperatures.append(exchange.get_variable_value(state, exchange.get_variable_handle(state, *VARIABLE)))

    def run(self):
        run(self.api, self.state)
        return self.temperatures


def run(api, state):
    with tempfile.TemporaryDirectory() as folder:
        assert api.runtime.run_energyplus(state, ["-d", folder, MODEL]) == 0
